# This file has not been built or run: the project's tests have no container engine.

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN make build

FROM debian:bookworm-slim
RUN apt-get update \
  && apt-get install -y --no-install-recommends ca-certificates tzdata \
  && rm -rf /var/lib/apt/lists/* \
  && useradd --system --uid 10001 --create-home ondue
COPY --from=build /source/target/release/ondue /usr/local/bin/
COPY --from=build /source/plugins/*.wasm /etc/ondue/plugins/
USER 10001
WORKDIR /etc/ondue
ENTRYPOINT ["ondue"]
CMD ["run"]
