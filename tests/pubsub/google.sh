# shellcheck shell=bash
# Google's Pub/Sub emulator and Python client, for the check and the benchmark. Source it after .ci/lib.sh.

# Installs what can be installed, and sets EMULATOR_JAR.
need_google_peers() {
    EMULATOR_JAR=${EMULATOR_JAR:-$(dpkg -L google-cloud-cli-pubsub-emulator 2>/dev/null | grep -- '-all\.jar$' || true)}
    if [ ! -f "$EMULATOR_JAR" ]; then
        echo "Google's Pub/Sub emulator is missing: install google-cloud-cli-pubsub-emulator from Google's apt" \
            "repository, or set EMULATOR_JAR to its cloud-pubsub-emulator-*-all.jar" >&2
        exit 1
    fi
    export EMULATOR_JAR
    command -v javac >/dev/null || need_apt default-jdk-headless
    command -v ip >/dev/null || need_apt iproute2
    need_pip google-cloud-pubsub==2.44.1
}

# Runs a command in a network namespace with loopback alone, so that no peer can reach anything else.
isolated() {
    unshare --map-root-user --net sh -c 'ip link set lo up && exec "$@"' sh "$@"
}

# Starts the emulator until this shell exits, and sets GOOGLE_EMULATOR_HOST. Any arguments go before `java`.
start_google_emulator() {
    emulator_log=$(mktemp)
    # It leaks direct memory with every REST request, and stops answering when that runs out.
    "$@" java -Xmx2g -XX:MaxDirectMemorySize=8g -jar "$EMULATOR_JAR" \
        --host=127.0.0.1 --port=8085 --pull_deadline=3000 >"$emulator_log" 2>&1 &
    emulator=$!
    trap 'kill -9 "$emulator"; wait "$emulator" 2>/dev/null || true; rm -f "$emulator_log"' EXIT
    export GOOGLE_EMULATOR_HOST=127.0.0.1:8085
    for _ in $(seq 600); do
        grep -q 'Server started' "$emulator_log" && return
        sleep 0.2
    done
    cat "$emulator_log" >&2
    exit 1
}
