# Sourced by the scripts that count instructions on the verbs stand-in, from the top of the checkout.
export FARSIDE_SECRET=counting FARSIDE_RDMA_CM=off
profile=${PROFILE:-$(mktemp)}
[ -n "${PROFILE:-}" ] || trap 'rm -f "$profile"' EXIT

# Builds one of the library's benches, and prints its path.
build() {
    cargo build --release -p farside --bench "$1" --message-format=json-render-diagnostics |
        sed -n 's/.*"executable":"\([^"]*\)".*/\1/p'
}

# instructions COUNT PROGRAM...: what the program's function `counted` executes, divided by COUNT.
# What the stand-in itself executes is left out, as a provider's work would be.
instructions() {
    tools/stand-in/run valgrind -q --tool=callgrind --fair-sched=yes --toggle-collect='*::counted' \
        --compress-strings=no --callgrind-out-file="$profile" "${@:2}" > /dev/null
    awk -v count="$1" '
        /^ob=/ { inside = /libibverbs/ }
        /^cob=/ { into = /libibverbs/ }
        /^calls=/ { getline; if (into && !inside) excluded += $2; into = 0 }
        /^totals:/ { total = $2 }
        END { printf "%.1f", (total - excluded) / count }' "$profile"
}
