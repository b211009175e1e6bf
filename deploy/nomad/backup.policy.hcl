# An ACL policy for a plugin's job, for backups. It shows each volume's registration, so that a backup follows the
# volume's parameters and can register it again. It changes nothing; `stowage node recover` needs rebind.policy.hcl.

namespace "*" {
  capabilities = ["csi-list-volume", "csi-read-volume"]
}
