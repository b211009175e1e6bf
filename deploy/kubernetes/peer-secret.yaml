# Kustomize cannot make a random value, but the cluster can: it fills a Secret of this type with a signed token, and
# keeps it. The token serves as the peer secret. Its account is bound to no role, and must stay so. The label makes
# an API server of 1.29 or later refuse the token.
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
  labels:
    kubernetes.io/legacy-token-invalid-since: "2000-01-01"
  annotations:
    kubernetes.io/service-account.name: stowage-peers
