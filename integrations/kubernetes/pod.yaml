# A pod with two GPUs, which prints their names.
apiVersion: v1
kind: Pod
metadata:
  name: two-gpus
spec:
  restartPolicy: Never
  containers:
    - name: job
      image: busybox:1.37
      command: [sh, -c, "echo $NVIDIA_VISIBLE_DEVICES"]
      resources:
        limits:
          gpufence.local/gpu: 2
