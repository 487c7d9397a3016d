apiVersion: v2
name: anteroom
description: Lets single Knative Services try anteroom as their sidecar, and puts the reasons of failures on Revisions
type: application
version: 0.1.0
appVersion: 0.1.0
