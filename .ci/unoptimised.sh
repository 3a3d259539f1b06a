# Sourced by the steps that build packages. They test packaging and not speed, so they share one
# folder of unoptimised dependencies. $scratch is a folder outside the checkout.
export CARGO_TARGET_DIR=$PWD/target/unoptimised CARGO_INCREMENTAL=0
# Packages outside the workspace lack its profile, and would otherwise build everything again.
export CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=false
export PIP_DISABLE_PIP_VERSION_CHECK=1
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
