# A pod with two GPUs of at least 16 GiB that have a direct link, which prints their names.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: linked-pair
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpufence.local
            count: 2
            selectors:
              - cel:
                  expression: device.capacity["gpufence.local"].memory.compareTo(quantity("16Gi")) >= 0
      constraints:
        - matchAttribute: gpufence.local/linkGroup
---
apiVersion: v1
kind: Pod
metadata:
  name: linked-pair
spec:
  restartPolicy: Never
  resourceClaims:
    - name: gpus
      resourceClaimTemplateName: linked-pair
  containers:
    - name: job
      image: busybox:1.37
      command: [sh, -c, "echo $NVIDIA_VISIBLE_DEVICES"]
      resources:
        claims:
          - name: gpus
