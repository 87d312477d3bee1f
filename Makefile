# Each target installs or builds what it needs. Everything is built in release mode and for the whole workspace, so
# that wasmtime is compiled only once.

EXAMPLES := $(notdir $(wildcard examples/rust/*))
CARGO_FLAGS := --release --workspace --locked
TEST := cargo test $(CARGO_FLAGS) --no-fail-fast
SEED ?= 1

# These tests keep every core busy with compilers, so they run apart from those that wait on short leases.
COMPILING := authoring:: languages:: sql_python:: sql_js::
ON_ANY_REDIS := $(TEST) --test behaviour -- --test-threads 4 $(addprefix --skip ,$(COMPILING)) $(ONLY)

.PHONY: build demo test test-cluster test-servers test-mysql test-packages chaos bench lint dist components test-tools

## The binary as target/release/ondue, and the Rust examples as plugins/<name>.wasm
build:
	@scripts/need rust
	cargo build $(CARGO_FLAGS) --bin ondue
	cargo build --locked --profile plugin --target wasm32-wasip2 $(addprefix -p ,$(EXAMPLES) probe)
	@mkdir -p plugins && for name in $(EXAMPLES); do \
	  built=target/wasm32-wasip2/plugin/$$(echo $$name | tr - _).wasm; \
	  cmp -s $$built plugins/$$name.wasm || { cp $$built plugins/.new && mv plugins/.new plugins/$$name.wasm; } || exit 1; \
	done

## The main job, from end to end
demo: build
	@scripts/need redis
	@scripts/demo

## Every test. ONLY=text runs the Rust tests with that text in their names.
test: test-tools components
ifdef ONLY
	$(TEST) -- --test-threads 4 $(ONLY)
else
	$(TEST) -- --test-threads 4 $(addprefix --skip ,$(COMPILING))
	$(TEST) --test behaviour -- --test-threads 2 $(COMPILING)
	scripts/check-sdks test
endif

## The behaviour tests, each on a Cluster of three primaries
test-cluster: test-tools
	TEST_CLUSTER=1 $(ON_ANY_REDIS)

## The behaviour tests on Redis 6.2, Redis 8 and Valkey
test-servers: test-tools
	@scripts/need other-servers
	for server in target/tools/servers/*/bin/redis-server; do TEST_REDIS_SERVER=$$PWD/$$server $(ON_ANY_REDIS) || exit 1; done

## The tests of SQL and the outbox, with MySQL in place of MariaDB
test-mysql: test-tools components
	@scripts/need mysql
	TEST_MYSQL_SERVER=target/tools/mysql/bin/mysqld $(TEST) --test behaviour -- --test-threads 2 $(or $(ONLY),sql outbox)

## That `cargo install`, from git and from the package, and the archive each run the main job outside the checkout
test-packages: dist
	@scripts/need redis
	scripts/test-packages

## The fault campaign. SHORT=1 gives the form that CI runs.
chaos: build
	@scripts/need redis faketime postgresql mariadb
	cargo build $(CARGO_FLAGS) --bin chaos
	target/release/chaos $(if $(SHORT),15000 1,200000 3) $(SEED)

## ondue beside its peers. SECTIONS="drain lateness" runs some of it.
bench: build components
	@scripts/need redis node postgresql mariadb pgbouncer
	cd tests/bench/bullmq && npm ci --silent
	cd tests/bench/graphile && npm ci --silent
	cargo build --release --locked --manifest-path tests/bench/peers/Cargo.toml --target-dir target
	@# The client's async functions are compiled with their caller, which must be optimized as the peers are.
	cargo build $(CARGO_FLAGS) --bin bench --config profile.release.package.ondue-tests.opt-level=3
	target/release/bench $(SECTIONS)

## Formatters, linters and type checkers, for every language here
lint:
	scripts/lint

## An archive with the binary and the ready-made plugins, in dist/
dist: build
	scripts/dist

components:
	@scripts/need rust
	scripts/build-components

test-tools: build
	@scripts/need redis openssl faketime java node python chromium schemathesis postgresql mariadb pgbouncer
	@[ tests/browser/node_modules -nt tests/browser/package-lock.json ] || (cd tests/browser && npm ci --silent)
