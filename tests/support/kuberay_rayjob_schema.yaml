# An excerpt of the RayJob CRD of KubeRay 1.6.0, https://github.com/ray-project/kuberay, by its
# authors, under the Apache License 2.0. kuberay.py has cut it down, and says how to renew it.
properties:
  apiVersion: {type: string}
  kind: {type: string}
  metadata: {type: object}
  spec:
    properties:
      backoffLimit: {default: 0, format: int32, type: integer}
      entrypoint: {type: string}
      rayClusterSpec:
        properties:
          authOptions:
            properties:
              mode:
                enum: [disabled, token]
                type: string
            type: object
          headGroupSpec:
            properties:
              rayStartParams:
                additionalProperties: {type: string}
                type: object
              template:
                properties:
                  metadata:
                    properties:
                      annotations:
                        additionalProperties: {type: string}
                        type: object
                    type: object
                  spec:
                    properties:
                      containers:
                        items:
                          properties:
                            envFrom:
                              items:
                                properties:
                                  secretRef:
                                    properties:
                                      name: {default: '', type: string}
                                      optional: {type: boolean}
                                    type: object
                                type: object
                              type: array
                            image: {type: string}
                            name: {type: string}
                            resources:
                              properties:
                                limits:
                                  additionalProperties:
                                    anyOf:
                                    - {type: integer}
                                    - {type: string}
                                    pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                                    x-kubernetes-int-or-string: true
                                  type: object
                              type: object
                            securityContext:
                              properties:
                                allowPrivilegeEscalation: {type: boolean}
                                capabilities:
                                  properties:
                                    drop:
                                      items: {type: string}
                                      type: array
                                  type: object
                              type: object
                            volumeMounts:
                              items:
                                properties:
                                  mountPath: {type: string}
                                  name: {type: string}
                                  readOnly: {type: boolean}
                                required: [mountPath, name]
                                type: object
                              type: array
                          required: [name]
                          type: object
                        type: array
                      securityContext:
                        properties:
                          runAsNonRoot: {type: boolean}
                          seccompProfile:
                            properties:
                              type: {type: string}
                            required: [type]
                            type: object
                        type: object
                      serviceAccountName: {type: string}
                      volumes:
                        items:
                          properties:
                            configMap:
                              properties:
                                name: {default: '', type: string}
                              type: object
                            emptyDir:
                              properties:
                                medium: {type: string}
                                sizeLimit:
                                  anyOf:
                                  - {type: integer}
                                  - {type: string}
                                  pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                              type: object
                            name: {type: string}
                          required: [name]
                          type: object
                        type: array
                    required: [containers]
                    type: object
                type: object
            required: [template]
            type: object
          rayVersion: {type: string}
          workerGroupSpecs:
            items:
              properties:
                groupName: {type: string}
                maxReplicas: {default: 2147483647, format: int32, type: integer}
                minReplicas: {default: 0, format: int32, type: integer}
                rayStartParams:
                  additionalProperties: {type: string}
                  type: object
                replicas: {default: 0, format: int32, type: integer}
                template:
                  properties:
                    metadata:
                      properties:
                        annotations:
                          additionalProperties: {type: string}
                          type: object
                      type: object
                    spec:
                      properties:
                        containers:
                          items:
                            properties:
                              envFrom:
                                items:
                                  properties:
                                    secretRef:
                                      properties:
                                        name: {default: '', type: string}
                                        optional: {type: boolean}
                                      type: object
                                  type: object
                                type: array
                              image: {type: string}
                              name: {type: string}
                              resources:
                                properties:
                                  limits:
                                    additionalProperties:
                                      anyOf:
                                      - {type: integer}
                                      - {type: string}
                                      pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                                      x-kubernetes-int-or-string: true
                                    type: object
                                type: object
                              securityContext:
                                properties:
                                  allowPrivilegeEscalation: {type: boolean}
                                  capabilities:
                                    properties:
                                      drop:
                                        items: {type: string}
                                        type: array
                                    type: object
                                type: object
                              volumeMounts:
                                items:
                                  properties:
                                    mountPath: {type: string}
                                    name: {type: string}
                                  required: [mountPath, name]
                                  type: object
                                type: array
                            required: [name]
                            type: object
                          type: array
                        securityContext:
                          properties:
                            runAsNonRoot: {type: boolean}
                            seccompProfile:
                              properties:
                                type: {type: string}
                              required: [type]
                              type: object
                          type: object
                        serviceAccountName: {type: string}
                        tolerations:
                          items:
                            properties:
                              effect: {type: string}
                              key: {type: string}
                              operator: {type: string}
                            type: object
                          type: array
                        volumes:
                          items:
                            properties:
                              emptyDir:
                                properties:
                                  medium: {type: string}
                                  sizeLimit:
                                    anyOf:
                                    - {type: integer}
                                    - {type: string}
                                    pattern: ^(\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))(([KMGTPE]i)|[numkMGTPE]|([eE](\+|-)?(([0-9]+(\.[0-9]*)?)|(\.[0-9]+))))?$
                                type: object
                              name: {type: string}
                            required: [name]
                            type: object
                          type: array
                      required: [containers]
                      type: object
                  type: object
              required: [groupName, maxReplicas, minReplicas, template]
              type: object
            type: array
        required: [headGroupSpec]
        type: object
      shutdownAfterJobFinishes: {type: boolean}
      submissionMode: {default: K8sJobMode, type: string}
      ttlSecondsAfterFinished: {default: 0, format: int32, type: integer}
    type: object
type: object
