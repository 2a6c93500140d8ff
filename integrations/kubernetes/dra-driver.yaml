# Runs `gpufence dra-driver` on the nodes labelled gpufence=true. It runs each host's own gpufence,
# so it needs no image of its own and is always of the agent's release.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpufence.local
spec:
  selectors:
    - cel:
        expression: device.driver == "gpufence.local" && device.attributes["gpufence.local"].healthy
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpufence
  namespace: kube-system
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufence
rules:
  # To publish the node's GPUs.
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [get, create, update]
  # To learn which GPUs the scheduler has chosen, and for which pod.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  # To make the node the owner of its slice.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufence
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: gpufence
subjects:
  - kind: ServiceAccount
    name: gpufence
    namespace: kube-system
---
# A role cannot say that each node's driver may write only that node's slice.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpufence
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [resourceslices]
  matchConditions:
    - name: from-gpufence
      expression: request.userInfo.username == "system:serviceaccount:kube-system:gpufence"
  validations:
    # A slice's driver and node cannot be changed, so this covers the old slice too.
    - expression: >-
        object.spec.driver == "gpufence.local" && has(object.spec.nodeName) &&
        object.spec.nodeName in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
      message: gpufence may publish only the GPUs of the node that it runs on
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpufence
spec:
  policyName: gpufence
  validationActions: [Deny]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpufence-dra
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpufence-dra
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpufence-dra
    spec:
      nodeSelector:
        gpufence: "true"
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      serviceAccountName: gpufence
      containers:
        - name: driver
          image: busybox:1.37
          command: [chroot, /host, gpufence, dra-driver]
          args:
            - --kubelet-dir=/var/lib/kubelet
            - --api-token-file=/var/lib/kubelet/plugins/gpufence.local/account/token
            - --api-ca=/var/lib/kubelet/plugins/gpufence.local/account/ca.crt
          env:
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [SYS_CHROOT]
          volumeMounts:
            - name: host
              mountPath: /host
              readOnly: true
              # Otherwise it would keep other pods' volumes mounted.
              mountPropagation: HostToContainer
            - name: registry
              mountPath: /host/var/lib/kubelet/plugins_registry
            - name: own
              mountPath: /host/var/lib/kubelet/plugins/gpufence.local
            - name: account
              mountPath: /host/var/lib/kubelet/plugins/gpufence.local/account
              readOnly: true
            - name: cdi
              mountPath: /host/run/cdi
      volumes:
        - name: host
          hostPath:
            path: /
        - name: registry
          hostPath:
            path: /var/lib/kubelet/plugins_registry
            type: Directory
        - name: own
          hostPath:
            path: /var/lib/kubelet/plugins/gpufence.local
            type: DirectoryOrCreate
        - name: cdi
          hostPath:
            path: /run/cdi
            type: DirectoryOrCreate
        - name: account
          projected:
            sources:
              - serviceAccountToken:
                  path: token
              - configMap:
                  name: kube-root-ca.crt
