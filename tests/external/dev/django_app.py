"""A Django project in one file, for `gunicorn django_app:application`. The benchmarks use it too."""

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

DOWNLOAD_BYTES = 20_000_000

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="unused", MIDDLEWARE=["django.middleware.common.CommonMiddleware"])
urlpatterns = [
    path("", lambda request: HttpResponse("hello\n")),
    path("upload", lambda request: HttpResponse(str(len(request.body)))),
    path("download", lambda request: HttpResponse(bytes(DOWNLOAD_BYTES))),
]
application = get_wsgi_application()
