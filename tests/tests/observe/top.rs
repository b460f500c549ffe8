use lb_tests::{Signal, wait_for, wait_until};

use super::*;

#[test]
fn top_follows_a_restart_and_gives_the_terminal_back() {
    let mut rig = Rig::start("", "");
    let lb = rig.site.balancer();
    let piped = lb.try_lodestone("top");
    assert!(piped.code == Some(1) && piped.stderr.contains("needs a terminal"), "{piped:?}");

    let tmux = format!("tmux -u -f /dev/null -S {}/tmux", lb.dir().display());
    let _server = lb.spawn_sh("tmux", &format!("{tmux} -D"));
    let script = "modes=$(stty -g); lodestone top; echo exit $?; \
        [ $modes = $(stty -g) ] && echo restored; read line";
    let script = lb.write("session.sh", script);
    wait_until("tmux listens", || lb.try_sh(&format!("{tmux} -N list-sessions")).succeeded());
    lb.sh(&format!("{tmux} new-session -d -x 120 -y 30 sh {}", script.display()));
    let screen = || lb.sh(&format!("{tmux} capture-pane -p"));
    let wait_for_text = |text: &str| {
        wait_for(&format!("top shows {text:?}"), || Some(screen()).filter(|it| it.contains(text)))
    };

    wait_for_text("Backends: 2 up");
    wait_until("traffic is drawn", || {
        rig.send_requests();
        screen().contains('█')
    });
    rig.daemon.stop(Signal::SIGKILL);
    wait_for_text("figures are old");
    let _daemon = lb.start_balancer(&rig.config);
    lb.lodestone(&format!("backend drain web {B1}"));
    assert!(!wait_for_text("1 up, 1 drain").contains("figures are old"));

    lb.sh(&format!("{tmux} send-keys s"));
    wait_for_text("sort: name");
    lb.sh(&format!("{tmux} send-keys q"));
    assert_eq!(wait_for_text("restored").trim(), "exit 0\nrestored");
}
