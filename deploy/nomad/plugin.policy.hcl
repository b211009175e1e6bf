# An ACL policy for a plugin's job. It shows the ids and names of volumes, and neither their secrets nor their data.

namespace "*" {
  capabilities = ["csi-list-volume"]
}
