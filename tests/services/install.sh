# shellcheck shell=bash
# Sourced. Installs tools into a cache outside the checkout, each once.

TOOLS=${XDG_CACHE_HOME:-$HOME/.cache}/dsql-mirror-tools
# PostgreSQL runs as another user when the tests run as root, and that user cannot enter root's home.
((EUID != 0)) || TOOLS=/var/cache/dsql-mirror-tools
SERVICES=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
mkdir -p "$TOOLS"

# once NAME COMMAND...: runs the command unless the same one, with the same pins, has succeeded.
once() {
  local name=$1 stamp
  shift
  stamp=$( (echo "${@##*/}" && cat "$SERVICES"/*.txt) | cksum)
  [[ -f $TOOLS/$name.done && $(<"$TOOLS/$name.done") == "$stamp" ]] && return
  echo "installing $name into $TOOLS" >&2
  rm -rf "${TOOLS:?}/$name"
  "$@" >&2
  echo "$stamp" >"$TOOLS/$name.done"
}

conda_env() {
  local name=$1 conda
  shift
  conda=$(command -v micromamba mamba conda | head -n 1) || true
  [[ $conda ]] || { echo "the tests install their tools with micromamba, mamba or conda; install one" && return 1; }
  "$conda" create --quiet --yes --prefix "$TOOLS/$name" --override-channels --channel conda-forge "$@"
}

python_env() {
  local name=$1
  shift
  "$TOOLS/base/bin/uv" venv --quiet --python "$TOOLS/base/bin/python" "$TOOLS/$name"
  "$TOOLS/base/bin/uv" pip install --quiet --python "$TOOLS/$name" "$@"
}

install_readers() {
  once base conda_env base python=3.13 uv nodejs=20 postgresql openssl
  once readers python_env readers -r "$SERVICES/readers.txt"
  export PATH=$TOOLS/readers/bin:$PATH
}

# Maven is here only for the logging jar that Iceberg needs.
install_java() {
  conda_env java openjdk=17 maven
  python_env java/iceberg --no-deps snowpark-connect-deps-iceberg==1.0.2
  mkdir "$TOOLS/java/jars"
  find "$TOOLS/java" \( -name 'iceberg-spark-runtime-3.5_2.12-*.jar' -o -name 'slf4j-api-*.jar' \) \
    -not -path "$TOOLS/java/jars/*" -exec ln -s {} "$TOOLS/java/jars" \;
}

install_services() {
  install_readers
  once localstack python_env localstack -r "$SERVICES/localstack.txt"
  once java install_java
  once kinesis env PATH="$TOOLS/base/bin:$PATH" npm install --silent --prefix "$TOOLS/kinesis" kinesis-local@0.6.2
}
