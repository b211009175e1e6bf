{{- /* `helm upgrade --reuse-values` leaves out the values that the installed chart did not have. */}}
{{- $monitoring := .Values.monitoring | default dict }}
{{- $labels := include "stowage.labels" (list . "monitoring") | fromYaml }}

{{- $monitor := $monitoring.podMonitor | default dict }}
{{- if $monitor.enabled }}
{{- $ports := list "health" }}
{{- range include "stowage.backends" . | fromYaml }}
  {{- $ports = append $ports (print .name "-health") }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "stowage.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge dict ($monitor.labels | default dict) $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- pick $labels "app.kubernetes.io/name" "app.kubernetes.io/instance" | toYaml | nindent 6 }}
  podMetricsEndpoints:
    {{- range $ports }}
    - port: {{ . }}
      {{- with $monitor.interval }}
      interval: {{ . }}
      {{- end }}
      {{- with $monitor.metricRelabelings }}
      metricRelabelings: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
{{- end }}

{{- $rule := $monitoring.prometheusRule | default dict }}
{{- if $rule.enabled }}
{{- $group := first (.Files.Get "monitoring/alerts.yaml" | fromYaml).groups }}
{{- $disabled := $rule.disabledAlerts | default list }}
{{- $names := list }}
{{- $kept := list }}
{{- range $group.rules }}
  {{- $names = append $names .alert }}
  {{- $isIdle := and (hasPrefix "StowageBackup" .alert) (not (include "stowage.backup" $)) }}
  {{- if not (or $isIdle (has .alert $disabled)) }}
    {{- $kept = append $kept . }}
  {{- end }}
{{- end }}
{{- range $disabled }}
  {{- if not (has . $names) }}
    {{- fail (printf "monitoring.prometheusRule.disabledAlerts has %s, which is no alert; use one of %s" . (join ", " $names)) }}
  {{- end }}
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "stowage.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge dict ($rule.labels | default dict) $labels | toYaml | nindent 4 }}
spec:
  groups: {{- list (set $group "rules" $kept) | toYaml | nindent 4 }}
{{- end }}

{{- $dashboard := $monitoring.dashboard | default dict }}
{{- if $dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "stowage.name" . }}-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge dict ($dashboard.labels | default dict) (dict "grafana_dashboard" "1") $labels | toYaml | nindent 4 }}
  {{- with $dashboard.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  stowage.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
