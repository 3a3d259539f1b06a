//! Moves a queue pair between states.

use std::sync::atomic::Ordering;

use super::{Inner, QueuePair};
use crate::{Access, Error, ErrorKind, Path, QueuePairState, Result, sys};

/// Queue pair numbers and packet sequence numbers have 24 bits.
const NUMBER_MASK: u32 = (1 << 24) - 1;

impl QueuePair {
    /// Connects it along `path` to the queue pair `remote_number`, and makes it ready to send.
    ///
    /// Each side's `local_psn` is the other's `remote_psn`; only their low 24 bits count. Send
    /// only once the peer has connected too. See `ibv_modify_qp(3)`.
    pub fn connect(
        &self,
        path: &Path,
        local_psn: u32,
        remote_number: u32,
        remote_psn: u32,
    ) -> Result<()> {
        let context = self.domain().context();
        path.check()?;
        if remote_number > NUMBER_MASK {
            let text = format!("{remote_number} is not a queue pair number, which has 24 bits");
            return Err(Error::invalid(text));
        }
        let state = self.state()?;
        if state != QueuePairState::INIT {
            return Err(Error::invalid(format!(
                "cannot connect queue pair {}: its state is \"{state}\" (a queue pair connects once)",
                self.number()
            )));
        }
        let max_message = context.port(path.port)?.max_msg_size;
        self.0.initialise(path.port, path.pkey_index)?;

        // Devices round these depths to powers of two, some up and some down. Rounding our own
        // requests down and the peer's allowance up keeps one within the other on all of them.
        let limits = context.attributes();
        let allowed = u32::from(path.responder_depth).next_power_of_two();
        let outstanding = u32::from(path.initiator_depth).min(limits.max_qp_init_rd_atom);
        let mut attributes = sys::ibv_qp_attr {
            qp_state: QueuePairState::READY_TO_RECEIVE.code(),
            ah_attr: path.address_vector(),
            path_mtu: path.mtu.code(),
            dest_qp_num: remote_number,
            rq_psn: remote_psn & NUMBER_MASK,
            max_dest_rd_atomic: allowed.min(limits.max_qp_rd_atom).min(128) as u8,
            min_rnr_timer: path.rnr_timer,
            sq_psn: local_psn & NUMBER_MASK,
            max_rd_atomic: outstanding.checked_ilog2().map_or(0, |log| 1 << log),
            timeout: path.ack_timeout,
            retry_cnt: path.retries,
            rnr_retry: path.rnr_retries,
            ..Default::default()
        };
        let receiving = sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        self.0.modify(attributes, receiving).map_err(|errno| self.path_error(path, errno))?;

        attributes.qp_state = QueuePairState::READY_TO_SEND.code();
        let sending = sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_MAX_QP_RD_ATOMIC
            | sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY;
        self.0.modify(attributes, sending).map_err(|errno| self.0.error("start", errno))?;
        self.0.max_message.store(max_message.max(1), Ordering::Relaxed);
        Ok(())
    }

    /// Ends the connection. Outstanding work completes as [flushed](crate::Status::FLUSHED).
    pub fn move_to_error(&self) -> Result<()> {
        self.0.fail()
    }

    /// Asks the device which state it is in.
    pub fn state(&self) -> Result<QueuePairState> {
        let context = self.domain().context();
        context.creator().check()?;
        let (mut now, mut initial) = (sys::ibv_qp_attr::default(), Default::default());
        let (query, raw) = (context.verbs().ibv_query_qp, self.0.raw.as_ptr());
        // SAFETY: the queue pair is alive, and both results are writable.
        sys::check(unsafe { query(raw, &raw mut now, sys::IBV_QP_STATE, &raw mut initial) })
            .map_err(|errno| self.0.error("query", errno))?;
        Ok(QueuePairState::from_code(now.qp_state))
    }

    /// The kernel answers every fault in a path with a bare number, so this looks for the cause.
    #[cold]
    fn path_error(&self, path: &Path, errno: i32) -> Error {
        let context = self.domain().context();
        let here = format!("{}:{}", context.name(), path.port);
        if !path.global {
            let attempt = format_args!("connect {here} to LID {}", path.remote_lid);
            return Error::os(attempt, errno).advise("a RoCE port needs a path with GIDs");
        }
        let local = match context.gid(path.port, path.gid_index.into()) {
            Ok(local) => local,
            Err(missing) => return missing,
        };
        let remedy = match context.best_gid(path.port, Some(path.remote_gid)) {
            Ok(best) if best.index != local.index => format!("GID {best} suits that peer better"),
            _ => "check that the peer's address answers a ping from this one".into(),
        };
        let (remote, cause) = (path.remote_gid.ip(), std::io::Error::from_raw_os_error(errno));
        let text =
            format!("cannot connect {here} from GID {local} to {remote}: {cause} ({remedy})");
        Error::explained(ErrorKind::Unreachable, errno, text)
    }
}

impl Inner {
    pub(super) fn initialise(&self, port: u8, pkey_index: u16) -> Result<()> {
        // What a peer may really do is decided by each registration's rights.
        let mut access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        access.set(Access::REMOTE_ATOMIC, self.domain.context().attributes().has_atomics());
        let attributes = sys::ibv_qp_attr {
            qp_state: QueuePairState::INIT.code(),
            port_num: port,
            pkey_index,
            qp_access_flags: access.bits(),
            ..Default::default()
        };
        let mask = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
        self.modify(attributes, mask).map_err(|errno| {
            self.error(&format!("give port {port} and partition slot {pkey_index} to"), errno)
        })
    }

    pub(crate) fn fail(&self) -> Result<()> {
        self.domain.context().creator().check()?;
        let qp_state = QueuePairState::ERROR.code();
        let attributes = sys::ibv_qp_attr { qp_state, ..Default::default() };
        self.modify(attributes, 0).map_err(|errno| self.error("stop", errno))
    }

    fn modify(&self, mut attributes: sys::ibv_qp_attr, mask: i32) -> Result<(), i32> {
        let modify = self.domain.context().verbs().ibv_modify_qp;
        // SAFETY: the queue pair is alive, and the attributes hold no pointer.
        sys::check(unsafe {
            modify(self.raw.as_ptr(), &raw mut attributes, sys::IBV_QP_STATE | mask)
        })
    }
}
