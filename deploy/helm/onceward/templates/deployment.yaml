{{- $sqlite := empty .Values.postgres.secretName -}}
{{- if and $sqlite (gt (int .Values.replicas) 1) -}}
  {{- fail "several replicas need PostgreSQL, because pods cannot share a SQLite ledger: set postgres.secretName, or replicas: 1" -}}
{{- end -}}
{{- $secret := required "secretName is required: a Secret with ONCEWARD_OPERATOR_TOKEN and the agents' tokens" .Values.secretName -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "onceward.name" . }}
  labels: {{- include "onceward.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    {{- if $sqlite }}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
    {{- end }}
  selector:
    matchLabels: {{- include "onceward.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "onceward.labels" . | nindent 8 }}
      annotations:
        # The gateway reads its file only at start.
        checksum/config: {{ include "onceward.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds .Values.stopGraceSeconds 15 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: onceward
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          args: [serve, --config, /etc/onceward/onceward.yaml, --workers, {{ quote .Values.workers }}]
          ports:
            - {name: http, containerPort: 8484}
          envFrom:
            - secretRef: {name: {{ quote $secret }}}
          env:
            # Named, so that a Secret without it stops the pod: replicas cannot share a token that one of them made up.
            - name: ONCEWARD_OPERATOR_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote $secret }}, key: ONCEWARD_OPERATOR_TOKEN}
            {{- if not $sqlite }}
            - name: LEDGER_URL
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.postgres.secretName }}, key: {{ quote .Values.postgres.secretKey }}}
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - {name: {{ quote $name }}, value: {{ quote $value }}}
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/onceward, readOnly: true}
            - {name: ledger, mountPath: /var/lib/onceward}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          # Not /readyz: a restart during a ledger outage would lose the outcomes that are waiting to be saved.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 7
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ quote .Values.preStopSeconds }}]}
          resources: {{ toJson .Values.resources }}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        - name: config
          configMap: {name: {{ include "onceward.name" . }}}
        - name: ledger
        {{- if $sqlite }}
          persistentVolumeClaim: {claimName: {{ include "onceward.name" . }}}
        {{- else }}
          # For the ledger's witnesses, which then outlast a restart of the container.
          emptyDir: {sizeLimit: 16Mi}
        {{- end }}
