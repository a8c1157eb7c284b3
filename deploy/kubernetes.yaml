# One job. It needs the image in a registry, and a key: see docs/deploy.md.
#
# Both parts are StatefulSets, not Jobs: an evicted process exits with 0, and must come back.
apiVersion: v1
kind: Service
metadata:
  name: paceline-coord
  labels: {app: paceline}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: paceline, role: coord}
  ports:
    - {name: coord, port: 7400}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: paceline-coord
  labels: {app: paceline}
spec:
  serviceName: paceline-coord
  replicas: 1
  selector:
    matchLabels: {app: paceline, role: coord}
  template:
    metadata:
      labels: {app: paceline, role: coord}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coord
          image: paceline
          command: [paceline, coord]
          env:
            - {name: PACELINE_KEY, value: /key/job.key}
            - {name: PACELINE_LISTEN, value: "0.0.0.0:7400"}
            - {name: PACELINE_DIR, value: /job/coord}
            # For `kubectl port-forward`. Make it 0.0.0.0:7480 for Prometheus.
            - {name: PACELINE_HTTP, value: "127.0.0.1:7480"}
          ports:
            - {name: coord, containerPort: 7400}
          livenessProbe:
            exec:
              command: [paceline, ping]
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /key, readOnly: true}
            - {name: job, mountPath: /job}
      volumes:
        - name: key
          secret: {secretName: paceline-key, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: job
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: paceline-node
  labels: {app: paceline}
spec:
  # Nodes dial each other by address, so no Service of this name is needed.
  serviceName: paceline-node
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: paceline, role: node}
  template:
    metadata:
      labels: {app: paceline, role: node}
    spec:
      automountServiceAccountToken: false
      # A node may take a minute to hand its work on.
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      # A checkpoint's two copies are of little use on one machine.
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: paceline, role: node}
      containers:
        - name: node
          image: paceline
          command: [paceline, node, --]
          args: [fashion-mnist, --epochs, "200"]
          env:
            - {name: PACELINE_KEY, value: /key/job.key}
            - {name: PACELINE_COORD, value: "paceline-coord:7400"}
            - {name: PACELINE_LISTEN, value: "0.0.0.0:7401"}
            - {name: PACELINE_DIR, value: /nodes/node}
            - {name: OMP_NUM_THREADS, value: "1"}
          ports:
            - {name: node, containerPort: 7401}
          # Not a liveness probe: a node listens only once it has found the coordinator.
          readinessProbe:
            exec:
              command: [paceline, ping, "127.0.0.1:7401"]
            timeoutSeconds: 10
          resources:
            requests: {cpu: "1", memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /key, readOnly: true}
            - {name: shares, mountPath: /nodes}
      volumes:
        - name: key
          secret: {secretName: paceline-key, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: shares
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
