# docker build -t terrace-router -f deploy/router.Dockerfile deploy

FROM python:3.11-slim-bookworm
RUN pip install --no-cache-dir vllm-router==0.1.17
USER 10001
ENTRYPOINT ["vllm-router"]
