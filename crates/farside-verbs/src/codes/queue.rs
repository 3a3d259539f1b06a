//! Codes that queues report.

code! {
    /// The state of a queue pair.
    QueuePairState(u32) {
        RESET = 0, IBV_QPS_RESET, "reset";
        INIT = 1, IBV_QPS_INIT, "init";
        READY_TO_RECEIVE = 2, IBV_QPS_RTR, "ready to receive";
        READY_TO_SEND = 3, IBV_QPS_RTS, "ready to send";
        SEND_QUEUE_DRAINED = 4, IBV_QPS_SQD, "send queue drained";
        SEND_QUEUE_ERROR = 5, IBV_QPS_SQE, "send queue error";
        ERROR = 6, IBV_QPS_ERR, "error";
    }
}

code! {
    /// How a work request ended. Any failure also ends its queue pair.
    Status(u32) {
        SUCCESS = 0, IBV_WC_SUCCESS, "success";
        LOCAL_LENGTH = 1, IBV_WC_LOC_LEN_ERR, "local length error";
        LOCAL_OPERATION = 2, IBV_WC_LOC_QP_OP_ERR, "local queue pair operation error";
        LOCAL_PROTECTION = 4, IBV_WC_LOC_PROT_ERR, "local protection error";
        FLUSHED = 5, IBV_WC_WR_FLUSH_ERR, "flushed";
        WINDOW_BIND = 6, IBV_WC_MW_BIND_ERR, "memory window bind error";
        BAD_RESPONSE = 7, IBV_WC_BAD_RESP_ERR, "bad response";
        LOCAL_ACCESS = 8, IBV_WC_LOC_ACCESS_ERR, "local access error";
        REMOTE_INVALID_REQUEST = 9, IBV_WC_REM_INV_REQ_ERR, "remote invalid request";
        REMOTE_ACCESS = 10, IBV_WC_REM_ACCESS_ERR, "remote access error";
        REMOTE_OPERATION = 11, IBV_WC_REM_OP_ERR, "remote operation error";
        RETRIES_EXCEEDED = 12, IBV_WC_RETRY_EXC_ERR, "transport retries exceeded";
        RNR_RETRIES_EXCEEDED = 13, IBV_WC_RNR_RETRY_EXC_ERR, "receiver-not-ready retries exceeded";
        REMOTE_ABORT = 16, IBV_WC_REM_ABORT_ERR, "aborted by the peer";
        FATAL = 19, IBV_WC_FATAL_ERR, "fatal device error";
        RESPONSE_TIMEOUT = 20, IBV_WC_RESP_TIMEOUT_ERR, "response timeout";
        GENERAL = 21, IBV_WC_GENERAL_ERR, "general error";
    }
}

impl Status {
    /// Whether the request did what was asked.
    #[inline]
    pub fn is_success(self) -> bool {
        self == Self::SUCCESS
    }

    /// The usual cause of this failure and what to check. Empty for success.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::SUCCESS => "",
            Self::LOCAL_LENGTH => {
                "the message is longer than the receive buffer or than the port's largest message"
            }
            Self::LOCAL_OPERATION => "the request does not fit the queue pair's limits or state",
            Self::LOCAL_PROTECTION => {
                "the local buffer is not registered in this protection domain with the rights needed"
            }
            Self::FLUSHED => {
                "the queue pair had already failed or been closed; an earlier completion may say why"
            }
            Self::LOCAL_ACCESS => {
                "the peer wrote with an immediate to memory that it may not write"
            }
            Self::REMOTE_INVALID_REQUEST => {
                "the peer's receive is too short, an atomic is misaligned, or the peer does not allow the operation"
            }
            Self::REMOTE_ACCESS => {
                "the remote key is wrong or stale, lacks the right, or does not cover the range"
            }
            Self::REMOTE_OPERATION => "the peer could not use its own buffer; see its completions",
            Self::RETRIES_EXCEEDED | Self::RESPONSE_TIMEOUT => {
                "the peer is gone or packets do not reach it; check the link, both GIDs, the MTU and, for RoCE, UDP port 4791"
            }
            Self::RNR_RETRIES_EXCEEDED => "the peer posted no receive in time",
            _ => "the kernel log of either host may say more",
        }
    }
}

code! {
    /// What an [`AsyncEvent`](crate::AsyncEvent) reports.
    EventKind(u32) {
        COMPLETION_QUEUE_ERROR = 0, IBV_EVENT_CQ_ERR, "completion queue overrun or error";
        QUEUE_PAIR_FATAL = 1, IBV_EVENT_QP_FATAL, "fatal queue pair error";
        QUEUE_PAIR_REQUEST_ERROR = 2, IBV_EVENT_QP_REQ_ERR, "invalid request from the peer";
        QUEUE_PAIR_ACCESS_ERROR = 3, IBV_EVENT_QP_ACCESS_ERR, "access violation by the peer";
        COMMUNICATION_ESTABLISHED = 4, IBV_EVENT_COMM_EST, "communication established";
        SEND_QUEUE_DRAINED = 5, IBV_EVENT_SQ_DRAINED, "send queue drained";
        PATH_MIGRATED = 6, IBV_EVENT_PATH_MIG, "path migrated";
        PATH_MIGRATION_ERROR = 7, IBV_EVENT_PATH_MIG_ERR, "path migration failed";
        DEVICE_FATAL = 8, IBV_EVENT_DEVICE_FATAL, "device failed or removed";
        PORT_ACTIVE = 9, IBV_EVENT_PORT_ACTIVE, "port active";
        PORT_ERROR = 10, IBV_EVENT_PORT_ERR, "port down";
        LID_CHANGED = 11, IBV_EVENT_LID_CHANGE, "LID changed";
        PKEY_CHANGED = 12, IBV_EVENT_PKEY_CHANGE, "partition keys changed";
        SUBNET_MANAGER_CHANGED = 13, IBV_EVENT_SM_CHANGE, "subnet manager changed";
        SHARED_QUEUE_ERROR = 14, IBV_EVENT_SRQ_ERR, "shared receive queue error";
        SHARED_QUEUE_LIMIT = 15, IBV_EVENT_SRQ_LIMIT_REACHED, "shared receive queue limit reached";
        LAST_RECEIVE_REACHED = 16, IBV_EVENT_QP_LAST_WQE_REACHED, "last shared receive reached";
        CLIENT_REREGISTER = 17, IBV_EVENT_CLIENT_REREGISTER, "subnet manager asks for reregistration";
        GID_CHANGED = 18, IBV_EVENT_GID_CHANGE, "GID table changed";
    }
}
