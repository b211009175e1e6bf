apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration

# Leave the machine's cgroups, sysctls and firewall alone.
featureGates:
  KubeletInUserNamespace: true
cgroupsPerQOS: false
enforceNodeAllocatable: []
makeIPTablesUtilChains: false

# Do not depend on the state of the machine.
failSwapOn: false
evictionHard:
  memory.available: 1Mi
imageGCHighThresholdPercent: 100
resolvConf: ""
volumePluginDir: /var/lib/flex-volumes

# Only the lab can reach this kubelet.
authentication:
  anonymous:
    enabled: true
  webhook:
    enabled: false
authorization:
  mode: AlwaysAllow

# A kubelet notices that a volume has grown only when it syncs the pod, by default once a minute.
syncFrequency: 10s
volumeStatsAggPeriod: 10s
