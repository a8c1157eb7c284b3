# Paceline, its Python package, and the example with its data. From the top of the checkout:
#
#   docker build -f deploy/Dockerfile -t paceline .
#
# The two bases must be of one release of Debian or Ubuntu. compose.gpu.yaml has those for CUDA.
ARG BASE_IMAGE=debian:12-slim
ARG BUILD_IMAGE=$BASE_IMAGE

FROM $BUILD_IMAGE AS build
ARG BUILD_PACKAGES="gcc libc6-dev cmake ninja-build pkg-config libzmq3-dev libczmq-dev \
    libmsgpack-dev libsqlite3-dev libjansson-dev libxxhash-dev libmicrohttpd-dev uthash-dev \
    libcurl4-gnutls-dev libgnutls28-dev libexpat1-dev zlib1g-dev libopenblas-dev"
COPY deploy/install-packages /usr/local/sbin/
RUN install-packages $BUILD_PACKAGES

ARG CUDA=OFF
COPY . /source
RUN cmake -S /source -B /build -G Ninja -DPACELINE_CUDA=$CUDA -DCMAKE_BUILD_TYPE=Release \
        -DCMAKE_C_FLAGS_RELEASE="-O2 -DNDEBUG" -DCMAKE_INSTALL_LIBDIR=lib \
        -DCMAKE_BUILD_WITH_INSTALL_RPATH=ON \
    && cmake --build /build \
    && cmake --install /build --prefix /out \
    && cp /build/fashion-mnist /out/bin/ \
    && if [ "$CUDA" = ON ]; then cp /build/fashion-mnist-gpu /out/bin/; fi \
    && install -D -m 644 /source/LICENSE /out/share/doc/paceline/LICENSE
# The libraries' packages have other names in each release, so ask which ones were linked.
RUN ldd /out/bin/* | awk '$3 ~ /^\// { print $3 }' | xargs realpath | sed 's|.*/|*/|' | sort -u \
    | xargs dpkg-query --search | cut -d: -f1 | sort -u >/libraries

FROM $BASE_IMAGE
ARG RUN_PACKAGES="ca-certificates dataset-fashion-mnist python3 python3-numpy python3-venv"
COPY deploy/install-packages /usr/local/sbin/
COPY --from=build /libraries /usr/local/share/paceline/
RUN install-packages $RUN_PACKAGES $(cat /usr/local/share/paceline/libraries)

COPY --from=build /out /usr/local
COPY python/paceline /opt/paceline
# A virtual environment, since Debian's own Python refuses `pip install torch`. A new volume takes
# its owner from the folder that it is mounted on.
RUN ldconfig \
    && chmod -R a+rX /opt/paceline \
    && mkdir /opt/paceline/_native \
    && ln -s /usr/local/bin/paceline /usr/local/lib/libpaceline.so /opt/paceline/_native/ \
    && python3 -m venv --system-site-packages /opt/venv \
    && mv /opt/paceline /opt/venv/lib/python3*/site-packages/ \
    && useradd --uid 10001 --user-group --create-home paceline \
    && install -d -o paceline -g paceline -m 700 /key /job /nodes /checkpoints
ENV PATH=/opt/venv/bin:$PATH

# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /home/paceline
EXPOSE 7400 7401
# NVIDIA's bases have one that prints a banner before every command.
ENTRYPOINT []
CMD ["paceline", "--help"]
