# MPICC chooses the MPI library, as in `make tune MPICC=mpicc.mpich`.
PREFIX ?= $(HOME)/.local
OUT ?= tuned
CARGO_TARGET_DIR ?= target
export CARGO_TARGET_DIR
export PATH := $(PATH):$(HOME)/.cargo/bin
ifdef MPICC
export MPICC
endif

RELEASE := $(CARGO_TARGET_DIR)/release
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
DIST := $(abspath $(CARGO_TARGET_DIR))/dist
NAME := colltune-$(VERSION)

.PHONY: build tune test lint bench install dist

build:
	@scripts/prepare build
	cargo build --release --workspace --locked

tune: build
	$(RELEASE)/colltune tune --out $(OUT)

# Tests that need root, both MPI libraries or two cores are marked `ignore`, and run as root.
# Many tests mostly wait for a scheduler, so one thread more than the cores shortens the run.
TEST_FLAGS := --test-threads=$(shell echo $$(($$(nproc) + 1))) $(if $(filter 0,$(shell id -u)),--include-ignored)

# The tests preload the runtime, which `cargo test` alone does not build.
# TESTS="runtime export::" selects tests by name, and CARGO_FLAGS=--release the optimized build.
test:
	@scripts/prepare test
	cargo build --workspace --locked --lib --bins --examples $(CARGO_FLAGS)
	cargo test --workspace --locked $(CARGO_FLAGS) $(if $(TESTS),--test commands) -- $(TEST_FLAGS) $(TESTS)

lint:
	cargo fmt --all --check
	shellcheck $$(grep -rlE '^#!.*sh$$' .ci analysis benches jobs scripts tests | grep -v '\.j2$$')
	cargo clippy --workspace --all-targets --locked -- -D warnings
	cargo clippy --all-targets --locked --no-default-features --features cli -- -D warnings
	cargo clippy --locked -p colltune-preload -- -D warnings

# BENCHES="runtime fit" selects benchmarks.
BENCHES ?= $(basename $(notdir $(wildcard benches/*.sh)))
bench: build
	@failed=; for name in $(BENCHES); do \
	    printf '\n== %s\n' $$name; benches/$$name.sh || failed="$$failed $$name"; \
	done; test -z "$$failed" || { echo "did not finish:$$failed" >&2; exit 1; }

install: build
	scripts/install $(RELEASE) "$(DESTDIR)$(PREFIX)" $(VERSION) "$(PREFIX)"

dist: build
	rm -rf $(DIST)
	scripts/install $(RELEASE) $(DIST)/$(NAME) $(VERSION) ""
	tar -C $(DIST) -czf $(DIST)/$(NAME)-$(shell uname -m).tar.gz $(NAME)
	rm -r $(DIST)/$(NAME)
	git archive --prefix=$(NAME)/ HEAD | tar -C $(DIST) -x
	cd $(DIST)/$(NAME) && mkdir -p .cargo && cargo vendor --locked --respect-source-config >.cargo/config.toml
	tar -C $(DIST) -czf $(DIST)/$(NAME)-source.tar.gz $(NAME)
	rm -r $(DIST)/$(NAME)
	@ls $(DIST)/*.tar.gz
