"""Explains why a sentiment classifier chose its label. The first load needs the export extra."""

import skerry

model = skerry.load("distilbert/distilbert-base-uncased-finetuned-sst-2-english")

for text in ("not bad at all", "a bad, awful movie"):
    result = model.explain(text, top_k=1)
    (pair,) = result.pairs
    words = " + ".join(result.features[index].text for index in pair.features)
    print(f"{text}: {result.target}, with a {pair.kind} of {words}")
