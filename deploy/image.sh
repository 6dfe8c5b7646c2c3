#!/bin/sh
# The install steps of both container images, run as root on Debian 12.
#   image.sh system   the packages that Cornu needs to run
#   image.sh cornu    Cornu itself, into /opt/cornu
set -eu
apt_install() {
    apt-get update --quiet
    DEBIAN_FRONTEND=noninteractive apt-get install --quiet --yes --no-install-recommends "$@"
    apt-get clean
    rm -rf /var/lib/apt/lists/*
}
case $1 in
system)
    apt_install python3
    ;;
cornu)
    apt_install python3-venv ca-certificates
    PIP_NO_CACHE_DIR=1 sh "$(dirname "$0")/install.sh" /opt/cornu
    # Only for building against torch or testing it.
    cd /opt/cornu/lib/python3*/site-packages
    rm -rf torch/include torch/test
    ;;
esac
