//! A Kubernetes device plugin.
