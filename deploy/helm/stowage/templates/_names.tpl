{{/* Starts the name of each object. It leaves room for a suffix within the 63 characters of a Service's name. */}}
{{- define "stowage.name" -}}
{{- $name := .Release.Name | replace "." "-" }}
{{- ternary $name (print "stowage-" $name) (hasPrefix "stowage" $name) | trunc 44 | trimSuffix "-" }}
{{- end }}

{{/* A backend's DaemonSet and its Service. Takes (list $ BACKEND). */}}
{{- define "stowage.nodeName" -}}
{{ include "stowage.name" (first .) }}-{{ (last .).name }}-node
{{- end }}

{{/* The chart no longer makes this Secret, but uses one that is there. */}}
{{- define "stowage.peerSecretName" -}}
{{ .Values.existingSecret | default (print (include "stowage.name" .) "-peers") }}
{{- end }}

{{- define "stowage.peerTokenName" -}}
{{ include "stowage.name" . }}-peer-token
{{- end }}

{{- define "stowage.controllerSecretName" -}}
{{ .Values.controller.existingSecret | default (print (include "stowage.name" .) "-authority") }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "stowage.selector" -}}
app.kubernetes.io/name: stowage
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "stowage.labels" -}}
{{ include "stowage.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
{{- end }}
