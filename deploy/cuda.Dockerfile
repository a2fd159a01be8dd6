# From the repository's root: docker build -f deploy/cuda.Dockerfile -t ascend-serving .
# TAG is the version of vLLM. For an older one, add --build-arg TAG=v0.35.0, v0.30.0 or v0.23.0.
ARG TAG=v0.36.0
FROM vllm/vllm-openai:${TAG}

# ModelArts runs a container as ma-user. An image may have given uid 1000 to another name.
RUN (getent group 100 >/dev/null || groupadd --gid 100 ma-group) \
    && if taken=$(id -nu 1000 2>/dev/null); then userdel "$taken"; fi \
    && useradd --create-home --uid 1000 --gid 100 --shell /bin/bash ma-user \
    && install -d -o 1000 -g 100 /home/mind/model

COPY pyproject.toml README.md /tmp/source/
COPY ascend_serving /tmp/source/ascend_serving
COPY configs /tmp/source/configs
COPY ops /tmp/source/ops
COPY scheduler /tmp/source/scheduler
COPY scripts/entrypoint /usr/local/bin/entrypoint
# Without its dependencies: the image has all that serving needs, and its torch must stay.
RUN python3 -m pip install --no-cache-dir --no-deps /tmp/source && rm -r /tmp/source

USER 1000:100
ENV HOME=/home/ma-user
WORKDIR /home/ma-user
EXPOSE 8080
ENTRYPOINT ["/usr/local/bin/entrypoint"]
CMD []
