//! The agent's place among an interface's TC filters. It is fixed, so that a new program
//! replaces the old in one step, and it needs no process to stay.

use std::{io, mem};

use anyhow::{Context, Result, bail};
use aya::programs::{
    SchedClassifier, TcAttachType,
    tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions},
};
use rtnetlink::packet_route::{
    RouteNetlinkMessage as Message,
    tc::{TcAttribute, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
};

use crate::net::Netlink;

/// Early, so that later filters see the unwrapped packet.
const PRIORITY: u16 = 7;
const HANDLE: u32 = 0x6080;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Ingress,
    Egress,
}

/// The filters of one link.
pub struct Filters<'a> {
    pub netlink: &'a Netlink,
    pub link: u32,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];

    pub fn program_name(self) -> &'static str {
        match self {
            Self::Ingress => "lodestone_in",
            Self::Egress => "lodestone_out",
        }
    }

    fn parent(self) -> TcHandle {
        let minor =
            if self == Self::Ingress { TcHandle::MIN_INGRESS } else { TcHandle::MIN_EGRESS };
        TcHandle { minor, ..TcHandle::CLSACT }
    }

    fn attach_type(self) -> TcAttachType {
        if self == Self::Ingress { TcAttachType::Ingress } else { TcAttachType::Egress }
    }
}

impl Filters<'_> {
    /// Whether the link has the qdisc that holds filters. An error if another is in its place.
    pub fn has_qdisc(&self, name: &str) -> Result<bool> {
        match self.qdisc_kind().context("cannot list the qdiscs")?.as_deref() {
            None => Ok(false),
            Some("clsact") => Ok(true),
            Some(other) => bail!(
                "{name} has an `{other}` qdisc, where the agent needs `clsact`, which takes the \
                 same filters; run `tc qdisc del dev {name} ingress; tc qdisc add dev {name} clsact` \
                 and add yours again"
            ),
        }
    }

    pub fn add_qdisc(&self, name: &str) -> Result<()> {
        tc::qdisc_add_clsact(name).with_context(|| {
            format!("cannot add a clsact qdisc to {name}; the kernel needs CONFIG_NET_SCH_INGRESS")
        })
    }

    /// Leaves a qdisc that holds somebody else's filter.
    pub fn remove_unused_qdisc(&self) -> io::Result<()> {
        if self.qdisc_kind()?.as_deref() == Some("clsact")
            && self.list(Direction::Ingress)?.is_empty()
            && self.list(Direction::Egress)?.is_empty()
        {
            self.netlink.change(Message::DelQueueDiscipline(self.message(TcHandle::CLSACT)), 0)?;
        }
        Ok(())
    }

    /// Does nothing if `program` is there already.
    pub fn attach(
        &self,
        name: &str,
        direction: Direction,
        program: &mut SchedClassifier,
    ) -> Result<()> {
        let (attach_type, handle) = (direction.attach_type(), HANDLE.into());
        let link = match self.own(direction)? {
            Some(id) if id == program.info()?.id() => return Ok(()),
            Some(_) => {
                let old = SchedClassifierLink::attached(name, attach_type, PRIORITY, handle, None)?;
                program.attach_to_link(old)
            }
            None => {
                let options = NlOptions { priority: PRIORITY, handle, classid: None };
                program.attach_with_options(name, attach_type, TcAttachOptions::Netlink(options))
            }
        };
        let link = link.with_context(|| {
            format!(
                "cannot attach to {name}; if `tc filter show dev {name} {}` lists another filter \
                 at pref {PRIORITY}, move it",
                format!("{direction:?}").to_lowercase()
            )
        })?;
        // Dropping the link would detach it. It holds no descriptor.
        mem::forget(program.take_link(link)?);
        Ok(())
    }

    pub fn detach(&self, direction: Direction) -> io::Result<()> {
        if self.own(direction)?.is_none() {
            return Ok(());
        }
        let mut filter = self.message(direction.parent());
        filter.header.handle = HANDLE.into();
        filter.header.info = u32::from(PRIORITY) << 16;
        self.netlink.change(Message::DelTrafficFilter(filter), 0)
    }

    /// The id of the program in the agent's place.
    pub fn own(&self, direction: Direction) -> io::Result<Option<u32>> {
        let filters = self.list(direction)?;
        let own = filters.iter().filter(|filter| {
            (filter.header.info >> 16, filter.header.handle) == (PRIORITY.into(), HANDLE.into())
        });
        let mut options = own.flat_map(|filter| &filter.attributes).flat_map(|item| match item {
            TcAttribute::Options(options) => options.as_slice(),
            _ => &[],
        });
        Ok(options.find_map(|option| match option {
            TcOption::Bpf(TcFilterBpfOption::ProgId(id)) => Some(*id),
            _ => None,
        }))
    }

    fn list(&self, direction: Direction) -> io::Result<Vec<TcMessage>> {
        let answer =
            self.netlink.dump(Message::GetTrafficFilter(self.message(direction.parent())))?;
        let filters = answer.into_iter().filter_map(|message| match message {
            Message::NewTrafficFilter(filter) => Some(filter),
            _ => None,
        });
        Ok(filters.collect())
    }

    fn qdisc_kind(&self) -> io::Result<Option<String>> {
        let answer = self.netlink.dump(Message::GetQueueDiscipline(TcMessage::default()))?;
        let wanted = (self.link as i32, TcHandle::CLSACT);
        let mut attributes = answer.into_iter().flat_map(|message| match message {
            Message::NewQueueDiscipline(it) if (it.header.index, it.header.parent) == wanted => {
                it.attributes
            }
            _ => Vec::new(),
        });
        Ok(attributes.find_map(|attribute| match attribute {
            TcAttribute::Kind(kind) => Some(kind),
            _ => None,
        }))
    }

    fn message(&self, parent: TcHandle) -> TcMessage {
        let mut message = TcMessage::with_index(self.link as i32);
        message.header.parent = parent;
        message
    }
}
