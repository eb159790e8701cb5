# Merged into every Deployment of stages.yaml.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      enableServiceLinks: false # a Service named streams-kafka would set STREAMS_KAFKA_* variables
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: streams
          image: snapshot-streams
          envFrom:
            - secretRef: { name: streams-settings }
          ports:
            - { name: metrics, containerPort: 9464 }
          # /ready fails while a server is away, which a restart would not fix.
          readinessProbe:
            httpGet: { path: /ready, port: metrics }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /live, port: metrics }
            initialDelaySeconds: 20
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: 250m, memory: 512Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: feeds, mountPath: /feeds, readOnly: true }
            - { name: kafka, mountPath: /kafka, readOnly: true }
            - { name: home, mountPath: /home/streams }
            - { name: scratch, mountPath: /tmp }
      volumes:
        - { name: feeds, configMap: { name: streams-feeds } }
        - { name: kafka, secret: { secretName: streams-kafka-config, optional: true } }
        - { name: home, emptyDir: {} }
        - { name: scratch, emptyDir: {} }
