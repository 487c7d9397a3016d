{{- with $api := include "anteroom.policyApi" . -}}
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicy
metadata:
  name: anteroom
spec:
  # Whatever goes wrong here, the pod is made, with Knative's own sidecar.
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    objectSelector:
      matchExpressions:
        - {key: serving.knative.dev/revision, operator: Exists}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    - name: has-a-sidecar
      expression: object.spec.containers.exists(it, it.name == 'queue-proxy')
  variables:
    - name: image
      expression: >-
        {{ toJson $.Values.sidecar.image }}
    # Annotations for every pod that runs that image, such as {"anteroom/drain-quiet-period": "10s"}.
    - name: settings
      expression: >-
        {{ include "anteroom.settings" $ }}
    - name: index
      expression: object.spec.containers.map(it, it.name).indexOf('queue-proxy')
    - name: sidecar
      expression: object.spec.containers[variables.index]
    - name: path
      expression: >-
        '/spec/containers/' + string(variables.index)
    - name: annotations
      expression: object.metadata.?annotations.orValue({})
    # The Service's annotation wins over its namespace's label, also to say no.
    - name: optsIn
      expression: >-
        string(variables.annotations[?'anteroom/sidecar']
        .orValue(namespaceObject.metadata.?labels[?'anteroom/sidecar'].orValue('')))
        .trim().lowerAscii() in ['true', 'enabled', 'yes', 'on', '1']
    - name: runsImage
      expression: variables.optsIn || variables.sidecar.image == variables.image
    # A pod with tuning annotations may run another build of anteroom, which Knative's configuration names.
    - name: needsAnnotations
      expression: >-
        (variables.runsImage || variables.annotations.exists(key, key.startsWith('anteroom/') && key != 'anteroom/sidecar'))
        && !variables.sidecar.?volumeMounts.orValue([]).exists(it, it.mountPath == '/etc/podinfo')
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          !variables.runsImage ? [] :
          [
            JSONPatch{op: 'replace', path: variables.path + '/image', value: variables.image},
            JSONPatch{op: 'add', path: '/metadata/labels/anteroom~1sidecar', value: 'true'}
          ]
          + (has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}])
          + variables.settings.filter(key, !(key in variables.annotations)).map(key,
            JSONPatch{op: 'add', path: '/metadata/annotations/' + jsonpatch.escapeKey(key), value: variables.settings[key]})
    # anteroom reads its settings from a file and not from variables, so that a wrong one is a warning and no crash.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          !variables.needsAnnotations ? [] :
          (has(object.spec.volumes) ? [] : [JSONPatch{op: 'add', path: '/spec/volumes', value: []}])
          + (has(variables.sidecar.volumeMounts) ? [] : [JSONPatch{op: 'add', path: variables.path + '/volumeMounts', value: []}])
          + [
            JSONPatch{op: 'add', path: '/spec/volumes/-', value: {
              'name': dyn('anteroom-annotations'),
              'downwardAPI': dyn({'items': [{'path': dyn('annotations'), 'fieldRef': dyn({'fieldPath': 'metadata.annotations'})}]})
            }},
            JSONPatch{op: 'add', path: variables.path + '/volumeMounts/-', value: {
              'name': 'anteroom-annotations', 'mountPath': '/etc/podinfo'
            }}
          ]
---
apiVersion: {{ $api }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: anteroom
spec:
  policyName: anteroom
{{- end }}
