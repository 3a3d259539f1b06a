//! Safe RDMA verbs, RDMA-CM and device discovery.
