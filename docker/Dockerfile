# One image for the API and for both kinds of worker. On Linux, torch brings its own CUDA libraries.
FROM python:3.11.14-slim-bookworm

ENV PYTHONUNBUFFERED=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

RUN --mount=type=bind,target=/checkout --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint /checkout/constraints.txt '/checkout[postgres]'
COPY docker/*.py /opt/ckptforge/

RUN useradd --uid 10001 --create-home ckptforge
# A new volume at /keys starts as a copy of this.
RUN install -d -o 10001 -m 700 /keys && install -o 10001 -m 600 /dev/null /keys/keys.yaml
USER 10001
WORKDIR /home/ckptforge

EXPOSE 8000
CMD ["ckptforge", "serve", "--host", "0.0.0.0"]
