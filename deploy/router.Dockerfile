# docker build -t terrace-router -f deploy/router.Dockerfile deploy

FROM python:3.11-slim-bookworm
RUN pip install --no-cache-dir vllm-router==0.1.17
COPY router.py /router.py
USER 10001
ENTRYPOINT ["python", "/router.py"]
