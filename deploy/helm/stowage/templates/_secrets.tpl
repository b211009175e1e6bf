{{/*
A secret that nobody can guess and that is in no manifest, so that rendering again changes nothing: the cluster fills a
Secret of this type with a signed token, and keeps it. The token must give its holder nothing, so its account is bound
to no role, and its label makes an API server of 1.29 or later refuse it. Takes (list $ NAME COMPONENT).
*/}}
{{- define "stowage.tokenSecret" -}}
{{- $name := index . 1 }}
{{- $labels := include "stowage.labels" (list (first .) (last .)) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ $name }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
    kubernetes.io/legacy-token-invalid-since: "2000-01-01"
  annotations:
    kubernetes.io/service-account.name: {{ $name }}
{{- end }}

{{- define "stowage.peerSecretVolume" -}}
- name: peers
{{- if .Values.existingSecret }}
  secret:
    secretName: {{ quote .Values.existingSecret }}
    defaultMode: 288 # 0440
    items:
      - key: {{ quote .Values.existingSecretKey }}
        path: secret
{{- else }}
  projected:
    defaultMode: 288 # 0440
    # The later source's file wins, so a cluster that has that Secret keeps its secret.
    sources:
      - secret: {name: {{ include "stowage.peerTokenName" . }}, items: [{key: token, path: secret}]}
      - secret: {name: {{ include "stowage.peerSecretName" . }}, optional: true}
{{- end }}
{{- end }}
