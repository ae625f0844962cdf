{{- /* Kubernetes adds these rules to its own roles view, edit and admin. */ -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "batchyard.metadata" (dict "root" . "role" "view" "clusterWide" true) | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [batchyard.dev]
    resources: [inferencemodels, inferencemodels/scale, inferencemodels/status]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "batchyard.metadata" (dict "root" . "role" "edit" "clusterWide" true) | nindent 2 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
rules:
  - apiGroups: [batchyard.dev]
    resources: [inferencemodels]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [batchyard.dev]
    resources: [inferencemodels/scale]
    verbs: [get, update, patch]
