{{- /*
Helm never upgrades what is in a chart's crds/ folder, so the CRD is a template. The annotations
keep it, and with it every model, when the release is uninstalled.
*/ -}}
{{- $crd := .Files.Get "files/inferencemodels.yaml" | fromYaml -}}
{{- $keep := dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Delete=false" -}}
{{- $_ := set $crd.metadata "annotations" $keep -}}
{{ toYaml $crd }}
