import httpx

from ckptforge import Client

KEY = "a-key-for-the-client-tests"


class Meddler(httpx.HTTPTransport):
    """Reaches the real service, and lets `meddle(request, reply)` stand in for a bad network or server."""

    def __init__(self, meddle):
        super().__init__()
        self.meddle, self.requests = meddle, []

    def handle_request(self, request):
        self.requests.append(request)
        reply = super().handle_request(request)
        reply.read()
        return self.meddle(request, reply) or reply


def meddled(service, meddle, **options):
    transport = Meddler(meddle)
    return Client(service.url, KEY, transport=transport, **options), transport.requests


def cut_short(reply, size):
    def body():
        yield reply.content[:size]
        if size < len(reply.content):
            raise httpx.ReadError("connection reset")

    return httpx.Response(reply.status_code, headers=reply.headers, content=body())
