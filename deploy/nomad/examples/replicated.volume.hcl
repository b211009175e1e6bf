# An ext4 volume with three replicas in LINSTOR's storage pool "pool_k8s", which user 1000 can write to.
type      = "csi"
plugin_id = "linstor.csi.linbit.com"
id        = "replicated"
name      = "replicated"

capacity_min = "1GiB"

parameters {
  autoPlace   = "3"
  storagePool = "pool_k8s"
  uid         = "1000"
  gid         = "1000"
}

# Without this block, even an empty one, Nomad does not expand a volume that is in use.
mount_options {}

capability {
  access_mode     = "single-node-writer"
  attachment_mode = "file-system"
}
