{{/* The newest version of the policy's API that the cluster serves, or nothing. */}}
{{- define "anteroom.policyApi" -}}
{{- $found := "" -}}
{{- range list "admissionregistration.k8s.io/v1beta1" "admissionregistration.k8s.io/v1" -}}
{{- if $.Capabilities.APIVersions.Has (printf "%s/MutatingAdmissionPolicy" .) }}{{ $found = . }}{{ end -}}
{{- end -}}
{{- if .Values.policy.enabled }}{{ $found }}{{ end -}}
{{- end -}}

{{/* The settings as annotations, in JSON, which CEL reads too. YAML has made numbers of some, and false of `off`. */}}
{{- define "anteroom.settings" -}}
{{- $annotations := dict -}}
{{- range $name, $value := .Values.sidecar.settings -}}
{{- if kindIs "bool" $value }}{{ $value = ternary "on" "off" $value }}{{ end -}}
{{- if kindIs "float64" $value }}{{ $value = int64 $value }}{{ end -}}
{{- $_ := set $annotations (printf "anteroom/%s" $name) (toString $value) -}}
{{- end -}}
{{- toJson $annotations -}}
{{- end -}}

{{/* What the controller's pods have in common with the one that cleans up after them. */}}
{{- define "anteroom.controllerContainer" -}}
name: controller
image: {{ .Values.controller.image | quote }}
resources:
  {{- toYaml .Values.controller.resources | nindent 2 }}
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
  seccompProfile:
    type: RuntimeDefault
{{- end -}}
