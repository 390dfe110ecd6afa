FROM python:3.14 AS build
COPY . /source
RUN python -m venv /opt/skerry && /opt/skerry/bin/pip install --no-cache-dir /source

FROM python:3.14-slim
COPY --from=build /opt/skerry /opt/skerry
RUN useradd --create-home skerry
USER skerry
ARG MODEL=gpt2
ENV PATH=/opt/skerry/bin:$PATH SKERRY_MODEL=$MODEL SKERRY_HOST=0.0.0.0
# Puts the model, and the screen's copy of it, in the image.
RUN python -c "import sys, skerry; skerry.load(sys.argv[1], prepare_screen=True)" "$MODEL"
EXPOSE 50051
ENTRYPOINT ["skerry", "serve"]
