# Makes anteroom the sidecar of every Revision, existing ones included, whose pods are then replaced:
#
#   kubectl -n knative-serving patch configmap config-deployment --type merge --patch-file deploy/knative-patch.yaml
#
# Note the old value first. Setting it again undoes this.
data:
  queue-sidecar-image: example.com/anteroom:0.1.0
