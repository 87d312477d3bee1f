# Each target installs or builds what it needs. Everything is built in release mode and for the whole workspace, so
# that wasmtime is compiled only once.

EXAMPLES := $(notdir $(wildcard examples/rust/*))
WASM := target/wasm32-wasip2/plugin
CARGO_FLAGS := --release --workspace --locked

.PHONY: build demo test bench

## The binary as target/release/ondue, and the Rust examples as plugins/<name>.wasm
build:
	@scripts/need rust
	cargo build $(CARGO_FLAGS) --bin ondue
	cargo build --locked --profile plugin --target wasm32-wasip2 $(addprefix -p ,$(EXAMPLES) probe)
	@for name in $(EXAMPLES); do \
	  built=$(WASM)/$$(echo $$name | tr - _).wasm; \
	  cmp -s $$built plugins/$$name.wasm || { cp $$built plugins/.new && mv plugins/.new plugins/$$name.wasm; }; \
	done

## The main job, from end to end
demo: build
	@scripts/need redis
	@scripts/demo

## Every test. ONLY=text runs those with that text in their names.
test: build
	@scripts/need redis openssl faketime java
	cargo test $(CARGO_FLAGS) --no-fail-fast -- --test-threads 4 $(ONLY)
