#!/bin/bash
# Build the Dockerfile with buildah, with no image pulled, and run both levels in it: as another
# user, with the dataset and home read-only, and with no network. Needs root, buildah, debootstrap.
#   deploy/check_image.sh BIDS_DIR WORK_DIR [more arguments for `buildah bud`]
# DEBIAN_MIRROR is where the base comes from.
set -euo pipefail
source=$(dirname "$(realpath "$0")")/..
bids=$(realpath "$1") work=$(realpath -m "$2")
shift 2
mkdir -p "$work"
buildah() { command buildah --root "$work/storage" --storage-driver vfs "$@"; }

if ! buildah inspect --type image debian-base >/dev/null 2>&1; then
    base=$(buildah from scratch)
    debootstrap --variant=minbase bookworm "$(buildah mount "$base")" ${DEBIAN_MIRROR:-}
    buildah commit --rm "$base" debian-base
fi
buildah bud --isolation chroot --pull-never --build-arg BASE=localhost/debian-base "$@" \
    --tag cornu "$source"

container=$(buildah from --pull-never localhost/cornu)
trap 'buildah rm "$container" >/dev/null' EXIT
megabytes=$(du -sxm --apparent-size "$(buildah mount "$container")" | cut -f1)
echo "The image unpacks to $megabytes MiB."
[ "$megabytes" -le 1907 ]  # 2 GB

out=$(mktemp -d "$work/out-XXXX") home=$(mktemp -d "$work/home-XXXX")
chown 4321:4321 "$out" "$home"
entrypoint=$(buildah inspect --type image --format '{{range .OCIv1.Config.Entrypoint}}{{.}} {{end}}' cornu)
for level in participant "group --contrast age"; do
    unshare --net buildah --root "$work/storage" --storage-driver vfs run --isolation chroot \
        --user 4321:4321 --env HOME=/home/user --volume "$home:/home/user:ro" \
        --volume "$bids:/data:ro" --volume "$out:/out" "$container" -- $entrypoint /data /out $level
done
cut -f1,4,5,7,8 "$out"/group/*_volumes.tsv
