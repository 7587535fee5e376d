# shellcheck shell=bash
# A real Storm cluster on this machine, for the check and the benchmark. Source it from the repository root.

# shellcheck source=/dev/null
. .ci/lib.sh
STORM_JARS=$TOOLS/storm-2.8.3

# Installs Java and Storm, and builds the launcher into $TOOLS/launcher with every warning an error.
storm_install() (
    exec 7>"$TOOLS/storm.lock"
    flock 7
    command -v javac >/dev/null || need_apt openjdk-17-jdk-headless
    command -v mvn >/dev/null || need_apt maven
    need_apt iproute2 procps curl
    if [ ! -d "$STORM_JARS" ]; then
        mvn -B -q -f tests/cluster/real/pom.xml dependency:copy-dependencies -DoutputDirectory="$STORM_JARS.part"
        mv "$STORM_JARS.part" "$STORM_JARS"
    fi
    if ! diff -rq -x target -x built src/cluster/launcher "$TOOLS/launcher" >/dev/null 2>&1 || [ ! -e "$TOOLS/launcher/built" ]; then
        rm -rf "$TOOLS/launcher"
        cp -r src/cluster/launcher "$TOOLS/launcher"
        mvn -B -q -f "$TOOLS/launcher/pom.xml" compile -Dmaven.compiler.failOnWarning=true
        touch "$TOOLS/launcher/built"
    fi
)

# Storm listens on every interface, so it gets a network with only loopback. Its processes end with the command, which
# must be a shell: the first process has to reap orphans, or a dead worker is never started again.
storm_isolate() {
    local user=()
    [ "$(id -u)" = 0 ] || user=(--user --map-root-user)
    unshare "${user[@]}" --net --pid --fork --kill-child --mount-proc "$@"
}

# wait_for SECONDS WHAT COMMAND...
wait_for() {
    local deadline=$((SECONDS + $1)) what=$2
    shift 2
    until "$@"; do
        if [ $SECONDS -ge $deadline ]; then
            echo "timed out waiting for $what" >&2
            return 1
        fi
        sleep 0.3
    done
}

listens() {
    [ -n "$(ss -Hltn "sport = :$1")" ]
}

# storm_daemon NAME PORT CLASS ARGUMENT...
storm_daemon() {
    java -cp "$STORM_HOME/lib/*:$STORM_HOME/conf" -Xmx512m -XX:+UseSerialGC -XX:TieredStopAtLevel=1 \
        -Dstorm.home="$STORM_HOME" -Dstorm.log.dir="$STORM_HOME/logs" -Dzookeeper.admin.enableServer=false \
        -Dlog4j.configurationFile="$STORM_HOME/log4j2/worker.xml" -Dlogfile.name="$1.log" \
        "org.apache.storm.$3" "${@:4}" >"$STORM_HOME/logs/$1.out" 2>&1 &
    wait_for 120 "$1" listens "$2"
}

# storm_start DIRECTORY SLOTS, inside storm_isolate, with further lines for storm.yaml on standard input.
storm_start() {
    export STORM_HOME=$1
    ip link set lo up
    mkdir -p "$STORM_HOME"/{conf,log4j2,logs}
    ln -s "$STORM_JARS" "$STORM_HOME/lib"
    ln -s "$STORM_JARS" "$STORM_HOME/lib-worker"
    cp tests/cluster/real/worker.xml "$STORM_HOME/log4j2"
    cat - >"$STORM_HOME/conf/storm.yaml"
    cat >>"$STORM_HOME/conf/storm.yaml" <<YAML
storm.zookeeper.servers: [127.0.0.1]
nimbus.seeds: [127.0.0.1]
storm.local.hostname: 127.0.0.1
supervisor.slots.ports: [$(seq -s, 6700 $((6699 + $2)))]
nimbus.monitor.freq.secs: 2
supervisor.monitor.frequency.secs: 1
YAML
    storm_daemon zookeeper 2181 shade.org.apache.zookeeper.server.ZooKeeperServerMain 2181 "$STORM_HOME/zookeeper"
    storm_daemon nimbus 6627 daemon.nimbus.Nimbus
    storm_daemon supervisor 6628 daemon.supervisor.Supervisor
}

# storm_jar JAR CLASS ARGUMENT...: what `storm jar` does.
storm_jar() {
    java -cp "$1:$STORM_HOME/lib/*:$STORM_HOME/conf" -XX:TieredStopAtLevel=1 -Dstorm.home="$STORM_HOME" -Dstorm.jar="$1" "${@:2}"
}

# The process ids of the workers of the topology NAME.
storm_workers() {
    pgrep -f "daemon\.worker\.Worker $1-[0-9]" | grep -vxFf <(pgrep -f 'storm\.LogWriter' || echo none)
}
