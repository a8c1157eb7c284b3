# A job that lives in a bucket, as a Job that completes. It has no Service and no claim.
# It needs the image in a registry, a key and the bucket's credentials: see docs/deploy.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: paceline
  labels: {app: paceline}
spec:
  # Without `completions`, pods are replaced until one has seen the job end.
  parallelism: 2
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      - action: Ignore
        onExitCodes: {operator: In, values: [143]}
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
  template:
    metadata:
      labels: {app: paceline}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      # A little more than --grace.
      terminationGracePeriodSeconds: 130
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: paceline}
      containers:
        - name: node
          image: paceline
          # An evicted pod hands its work on and would exit with 0, which must not complete the Job.
          command:
            - sh
            - -c
            - |
              trap 'kill $!; wait $!; exit 143' TERM
              paceline join "$PLACE" -- "$@" &
              wait $!
            - join
          args: [fashion-mnist, --epochs, "200"]
          env:
            - {name: PLACE, value: "s3://my-bucket/my-job"}
            - {name: PACELINE_KEY, value: /key/job.key}
            - {name: OMP_NUM_THREADS, value: "1"}
          # AWS_ACCESS_KEY_ID and the like. A service account with a role needs none.
          envFrom:
            - secretRef: {name: paceline-bucket, optional: true}
          resources:
            requests: {cpu: "1", memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: key, mountPath: /key, readOnly: true}
      volumes:
        - name: key
          secret: {secretName: paceline-key, defaultMode: 0440}
