# Kustomize cannot make a random value, but the cluster can: it fills a Secret of this type with a signed token, and
# keeps it. The token serves as the peer secret. Its account is bound to no role, and must stay so.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stowage-peers
  namespace: stowage
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: stowage-peers
  namespace: stowage
  annotations:
    kubernetes.io/service-account.name: stowage-peers
