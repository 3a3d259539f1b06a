# Sourced by the steps that build packages. They test packaging and not speed, so they share one
# folder of unoptimised dependencies. $scratch is a folder outside the checkout.
export CARGO_TARGET_DIR=$PWD/target/unoptimised CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_INCREMENTAL=0
export PIP_DISABLE_PIP_VERSION_CHECK=1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
