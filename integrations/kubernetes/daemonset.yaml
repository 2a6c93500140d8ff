# Runs `gpufence kubelet-plugin` on the nodes labelled gpufence=true. It runs each host's own gpufence,
# so it needs no image of its own and is always of the agent's release.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpufence
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: gpufence
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpufence
    spec:
      nodeSelector:
        gpufence: "true"
      tolerations:
        - operator: Exists
      priorityClassName: system-node-critical
      automountServiceAccountToken: false
      # To see which containers still have a GPU.
      hostPID: true
      # It uses no network, and so need not wait for the network plugin.
      hostNetwork: true
      containers:
        - name: plugin
          image: busybox:1.37
          command: [chroot, /host, gpufence, kubelet-plugin]
          args: [--resource=gpufence.local/gpu]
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
            - name: device-plugins
              mountPath: /host/var/lib/kubelet/device-plugins
      volumes:
        - name: host
          hostPath:
            path: /
        - name: device-plugins
          hostPath:
            path: /var/lib/kubelet/device-plugins
            type: Directory
