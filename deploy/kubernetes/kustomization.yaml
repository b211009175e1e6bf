apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: stowage
resources:
  - namespace.yaml
  - peer-secret.yaml
  - stowage.yaml
