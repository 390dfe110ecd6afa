import sys

from skerry.cli.main import main

sys.exit(main())
