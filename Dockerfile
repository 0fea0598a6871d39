# docker build -t terrace .
# docker run --gpus all -p 8000:8000 -v models:/data -e TERRACE_API_KEY terrace serve MODEL
#
# `--target cpu` leaves out the CUDA libraries, which are most of the image. For a driver of CUDA 12, add
# `--build-arg CUDA_WHEELS="nvidia-cuda-nvrtc-cu12==12.9.* nvidia-cublas-cu12==12.9.*"`.

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked && cp target/release/terrace /terrace

# The driver comes from the host. Kernels are compiled at start, so no toolkit is needed.
FROM python:3.11-slim-bookworm AS cuda-libraries
ARG CUDA_WHEELS="nvidia-cuda-nvrtc==13.0.* nvidia-cublas==13.0.*"
RUN pip install --no-cache-dir --no-deps --target /wheels $CUDA_WHEELS \
    && mkdir /cuda && mv /wheels/nvidia/*/lib/lib*.so* /cuda

FROM debian:bookworm-slim AS cpu
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /terrace /usr/local/bin/terrace
RUN useradd --uid 10001 --home-dir /data --create-home terrace
USER 10001
# Models, compiled kernels and the disk tier all go under the home folder.
ENV HOME=/data
# A published port needs every address, so the server does not start without a key.
ENV TERRACE_HOST=0.0.0.0 TERRACE_REQUIRE_API_KEY=true
WORKDIR /data
EXPOSE 8000
ENTRYPOINT ["terrace"]
CMD ["serve"]

FROM cpu AS cuda
COPY --from=cuda-libraries /cuda /opt/cuda/lib
ENV LD_LIBRARY_PATH=/opt/cuda/lib:/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute
