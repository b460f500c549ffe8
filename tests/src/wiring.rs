//! Cables and switches between hosts.

use crate::{Host, wait_until};

impl Host {
    /// Joins two hosts by a veth pair that behaves like a cable between real NICs.
    pub fn wire(&self, interface: &str, peer: &Host, peer_interface: &str, mtu: u32) {
        self.sh(&format!(
            "ip link add name {interface} mtu {mtu} type veth \
             peer name {peer_interface} mtu {mtu} netns {}",
            peer.network_path()
        ));
        let ends = [(self, interface), (peer, peer_interface)];
        for (host, interface) in ends {
            // XDP needs checksums and VLAN tags in the frame itself, and a veth takes frames
            // that XDP sends only while GRO is on.
            host.sh(&format!(
                "ethtool -K {interface} tx off txvlan off rxvlan off gro on
                 ip link set dev {interface} up"
            ));
        }
        for (host, interface) in ends {
            host.wait_for_carrier(interface);
        }
    }

    /// Adds a switch inside this host. The host can hold addresses on it.
    pub fn add_bridge(&self, bridge: &str) {
        // Without an address of its own, a bridge changes it as ports come and go.
        let [a, b, c, d] = fastrand::u32(..).to_be_bytes();
        self.sh(&format!(
            "ip link add name {bridge} address 02:00:{a:02x}:{b:02x}:{c:02x}:{d:02x} \
             up type bridge mcast_snooping 0 forward_delay 0"
        ));
    }

    /// Plugs `interface` into a bridge of `switch`. The port there is `HOST-INTERFACE`.
    pub fn plug(&self, interface: &str, switch: &Host, bridge: &str, mtu: u32) {
        let port = format!("{}-{interface}", self.name());
        self.wire(interface, switch, &port, mtu);
        switch.sh(&format!("ip link set dev {port} master {bridge}"));
        switch.wait_for_carrier(bridge);
    }

    /// Adds an address, written with its prefix length.
    pub fn add_address(&self, interface: &str, address: &str) {
        let flags = if address.contains(':') { "nodad" } else { "" };
        self.sh(&format!("ip address add {address} dev {interface} {flags}"));
    }

    pub fn index(&self, interface: &str) -> u32 {
        self.interface_file(interface, "ifindex").parse().expect("a number")
    }

    pub fn mac(&self, interface: &str) -> [u8; 6] {
        let text = self.interface_file(interface, "address");
        std::array::from_fn(|at| u8::from_str_radix(&text[3 * at..][..2], 16).expect("hex"))
    }

    /// One of an interface's counters, such as `rx_bytes`.
    pub fn statistic(&self, interface: &str, name: &str) -> u64 {
        self.interface_file(interface, &format!("statistics/{name}")).parse().expect("a number")
    }

    /// The ID of the XDP program on an interface.
    pub fn xdp_program(&self, interface: &str) -> Option<u64> {
        self.link(interface)["xdp"]["prog"]["id"].as_u64()
    }

    fn link(&self, interface: &str) -> serde_json::Value {
        let text = self.sh(&format!("ip -json link show dev {interface}"));
        serde_json::from_str::<serde_json::Value>(&text).expect("JSON from ip")[0].take()
    }

    fn wait_for_carrier(&self, interface: &str) {
        wait_until(&format!("{interface} on {} is up", self.name()), || {
            self.link(interface)["operstate"] != "DOWN"
                && self.interface_file(interface, "carrier") == "1"
        });
    }

    fn interface_file(&self, interface: &str, name: &str) -> String {
        let path = format!("/sys/class/net/{interface}/{name}");
        let text = self.run(|| std::fs::read_to_string(&path));
        text.unwrap_or_else(|error| panic!("{path} on {}: {error}", self.name())).trim().into()
    }
}
