# One agent, its gateway on SQLite, and an MCP server that shares no network with the agent.
name: onceward-sidecar

services:
  agent:
    image: ${AGENT_IMAGE:?name your agent's image}
    environment:
      MCP_URL: http://onceward:8484/mcp
      MCP_TOKEN: ${AGENT_TOKEN:?make one with openssl rand -hex 32}
    networks: [agents]
    depends_on:
      onceward: {condition: service_healthy}

  onceward:
    build: ../../..
    environment:
      AGENT_TOKEN: ${AGENT_TOKEN:?make one with openssl rand -hex 32}
      XDG_CACHE_HOME: /var/cache
    volumes:
      - ./onceward.yaml:/etc/onceward/onceward.yaml:ro
      - ledger:/var/lib/onceward
      # Apart from the ledger, so that the gateway can tell if that volume is lost or rolled back.
      - witnesses:/var/cache/onceward
    networks: [agents, upstreams]
    # So that the server is still there while the gateway finishes its writes.
    depends_on: [upstream]
    restart: unless-stopped
    # Above stop_grace. Docker's own 10 s would leave slower writes unknown.
    stop_grace_period: 40s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  # Publish no port here: the agent could reach it through the host.
  upstream:
    image: ${UPSTREAM_IMAGE:?name your MCP server's image}
    networks: [upstreams]
    restart: unless-stopped

networks:
  agents:
  upstreams:

volumes:
  ledger:
  witnesses:
