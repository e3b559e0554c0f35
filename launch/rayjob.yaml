# Needs KubeRay 1.6, and a ConfigMap and a ServiceAccount that are both called shardline.
# A Secret of that name, if there is one, gives the pods their keys.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardline
spec:
  entrypoint: >-
    python -m launch train /etc/shardline/config.yaml
    run.dir=s3://my-bucket/runs/my-run storage.dir=/scratch
    cluster.device=cuda cluster.workers=8 cluster.wait_seconds=1800
  # In this mode, losing the head fails the job. In the default one, KubeRay goes by a submitter
  # pod, which may wait for ever on a head whose node has vanished. The job starts before the
  # GPU pods are up, so keep the three cluster keys above: they make it wait for those.
  submissionMode: SidecarMode
  backoffLimit: 3  # a retry gets a new cluster, and resumes from run.dir
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600  # the job's log goes with the head pod
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0", object-store-memory: "2000000000"}
      template:
        metadata:
          annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
        spec:
          serviceAccountName: shardline
          securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: head
              image: registry.example.com/shardline:0.1.0
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              envFrom:
                - secretRef: {name: shardline, optional: true}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: config, mountPath: /etc/shardline, readOnly: true}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: config, configMap: {name: shardline}}
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {object-store-memory: "2000000000"}
        template:
          metadata:
            annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
          spec:
            serviceAccountName: shardline
            securityContext: {runAsNonRoot: true, seccompProfile: {type: RuntimeDefault}}
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: node
                image: registry.example.com/shardline:0.1.0
                securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
                envFrom:
                  - secretRef: {name: shardline, optional: true}
                resources:
                  limits: {cpu: "40", memory: 320Gi, nvidia.com/gpu: "4"}
                volumeMounts:
                  - {name: scratch, mountPath: /scratch}
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - {name: scratch, emptyDir: {}}
              - {name: shm, emptyDir: {medium: Memory, sizeLimit: 16Gi}}  # for Ray and NCCL
